"""Writing a network as a file to deploy, and verifying that file."""
