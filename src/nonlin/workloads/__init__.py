"""Running a user's model: loading it, making inputs, and taking a step that does not change it."""
