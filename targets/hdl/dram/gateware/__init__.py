"""The hardware of a design with external memory."""
