// The whole design for the @@title: a clock, the core behind its serial link, and the SDRAM.
module @@{top}_board (
@@{held_ports}@@{pad_ports}    input wire osc,
    input wire rx,
    output wire tx
);
  wire clock, shifted, locked, memory_reset, memory_ready;
@@{wires}@@{held}  @@{top}_clock source (.osc(osc), .clock(clock), .locked(locked), .shifted(shifted));
  @@{top}_link link (
      .clock(clock), .locked(locked), .rx(rx), .tx(tx),
      .memory_reset(memory_reset), .memory_ready(memory_ready)@@buses
  );
  @@{top}_sdram sdram (
      .clock(clock), .shifted(shifted), .reset(memory_reset), .ready(memory_ready)@@buses@@pads
  );
endmodule
