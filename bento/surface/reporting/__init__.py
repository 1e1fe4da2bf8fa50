"""An analysis written out: as text, HTML, SARIF, CSV, or pmemcheck's store log."""
