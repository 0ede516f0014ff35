"""The second question: are the model's results right, as a user reads them?"""
