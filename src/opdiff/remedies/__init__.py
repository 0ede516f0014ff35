"""What to do about a finding: advice, and the files and options of each toolchain."""
