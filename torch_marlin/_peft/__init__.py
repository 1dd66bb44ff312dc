"""LoRA on packed layers, through PEFT."""
