"""What is particular to the models of transformers, diffusers, timm and Lightning."""
