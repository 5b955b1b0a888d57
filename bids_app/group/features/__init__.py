"""Feature sets: their names, and their values by region, by voxel or on the white-matter skeleton."""
