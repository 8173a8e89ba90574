"""The HTML report, and the workbook of rating tables."""
