"""Whole jobs: one file to one result, many files, and the cluster that they run on."""
