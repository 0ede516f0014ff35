"""Running a model on a device. `protocol` says what each device provides."""
