"""report.html. Python builds a page from components, and the script in template.html draws it."""
