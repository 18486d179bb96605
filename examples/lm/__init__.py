"""What `train_lm.py` is made of: the model, its files, its data, snapshots and sampling."""
