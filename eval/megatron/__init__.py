"""The evaluation under Megatron-Core: preparing models and data, and measuring on several ranks."""
