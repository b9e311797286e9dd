"""Utilities that every other package uses: errors, pytrees, stored schemas, storage and compilation."""
