"""The training loop, collection, evaluation and real time."""
