"""The hardware of the serial link, from the UART's pins to the core's streams."""
