"""The checkpoints and settings that Mesh TensorFlow's Transformer wrote."""
