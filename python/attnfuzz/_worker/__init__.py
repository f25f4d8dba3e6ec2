"""What runs in a worker process: loading a subject, running its steps and classifying its exceptions."""
