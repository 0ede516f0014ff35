"""Every path through opdiff, timed beside the last release and the vendor's tools."""
