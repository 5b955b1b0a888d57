"""What every other layer uses: errors, messages, options, the table of measures, runtime, imaging and atlases."""
