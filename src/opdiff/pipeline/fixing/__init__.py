"""`opdiff fix`: mends are built and run on a device. `search` has the steps in order."""
