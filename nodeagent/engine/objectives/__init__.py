"""What training minimises. Each objective makes a step's `Loss`, and the loop knows no more of it."""
