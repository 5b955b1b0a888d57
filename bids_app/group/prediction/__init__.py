"""The saved model, and the predict level that applies it to new visits."""
