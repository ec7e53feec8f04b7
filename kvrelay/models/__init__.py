"""The two model back ends (`tuned` and `general`), and the readers of Hugging Face configs and checkpoints."""
