"""What each loss computes from one device's logits: row statistics, and a function of them."""
