// Makes @@mhz MHz from the board's oscillator of @@source MHz.
module @@{top}_clock (
    input wire osc,
    output wire clock,
@@{more_ports}    output wire locked
);
@@body
endmodule
