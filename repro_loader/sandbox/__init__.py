"""Keep the user's files as they were, whoever writes."""
