"""What the neural algorithms share: settings, the learning loop, the plan of quick paths, and saving."""
