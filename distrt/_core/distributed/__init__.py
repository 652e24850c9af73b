"""What moves tensors between ranks: redistribution, gradient buckets, DDP and ZeRO."""
