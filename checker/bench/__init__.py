"""Times calls beside other libraries, each in a process of its own."""
