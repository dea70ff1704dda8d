"""The Amaranth building blocks of a stage: datapaths, multipliers, counters and ROMs."""
