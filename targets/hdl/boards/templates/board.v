// The whole design for the @@title: a clock, and the core behind its serial link.
module @@{top}_board (
@@{held_ports}    input wire osc,
    input wire rx,
    output wire tx
);
  wire clock, locked;
@@{held}  @@{top}_clock source (.osc(osc), .clock(clock), .locked(locked));
  @@{top}_link link (.clock(clock), .locked(locked), .rx(rx), .tx(tx));
endmodule
