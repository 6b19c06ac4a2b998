"""Training a transformer over slow, distant links: gradnet beside DDP and torchft."""
