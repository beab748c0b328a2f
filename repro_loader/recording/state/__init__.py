"""Watch what loading does to stored data and to shared handles."""
