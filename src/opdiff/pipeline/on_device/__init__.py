"""`opdiff run`: a model is built, run and watched on a device. `answer` has the steps in order."""
