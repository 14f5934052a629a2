"""End-to-end workflows that combine the lower layers: `batch` scores files, and `building` makes models."""
