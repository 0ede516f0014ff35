"""All that exists only to match the vendor's `msaccucmp`."""
