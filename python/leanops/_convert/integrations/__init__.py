"""What the converter knows about transformers and PEFT."""
