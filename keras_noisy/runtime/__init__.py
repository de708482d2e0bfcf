"""Internal: runs graphs fast, and writes files safely."""
