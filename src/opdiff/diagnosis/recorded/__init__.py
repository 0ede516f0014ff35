"""What a PyTorch recording shows apart from its operators' errors: settings, updates and bits."""
