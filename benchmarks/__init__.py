"""gradnet compared with other tools, on the same work in the same run. See README.md here."""
