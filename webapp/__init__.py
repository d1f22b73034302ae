"""The Django project and the command line. Importing this package does not import Django."""
