"""Scripts as users write them, for one machine. The tests run each alone and on peers."""
