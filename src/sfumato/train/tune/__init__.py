"""`sfumato train`: fine-tuning on users' own rows, by LoRA or of all weights, in one process or many."""
