// Makes @@mhz MHz from the board's oscillator of @@source MHz.
module @@{top}_clock (
    input wire osc,
    output wire clock,
    output wire locked
);
@@body
endmodule
