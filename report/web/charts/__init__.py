"""SVG chart geometry and the data of each chart."""
