"""`report.html`: one page, with no outside file, that describes an export."""
