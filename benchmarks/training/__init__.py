"""What compression does to training: the accuracy reached, and the time that it takes."""
