"""The checks of `verify`, one module for each part of a study. They report and never raise."""
