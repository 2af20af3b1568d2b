"""Running a user's model: making inputs, and taking a step that does not change it."""
