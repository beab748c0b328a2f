"""Watch loaders, their fetches and single samples."""
