"""LoRA adapters, from the folder that peft saves to the form that the kernels take."""
