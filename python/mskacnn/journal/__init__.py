"""The stored attempts of a server: their records, samples and models."""
