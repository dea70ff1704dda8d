// A self-checking bench for @@top. It prints PASS, or FAIL and stops with an error.
// Run it in rtl/, where the ROMs' files are:
//   iverilog -o ../tb/bench.vvp ../tb/@@{top}_tb.v @@sources && vvp ../tb/bench.vvp

module @@{top}_tb;
  parameter VECTORS = "../tb/";
  localparam SAMPLES = @@samples;

  reg aclk = 0, aresetn = 0;
  reg [63:0] cycle = 0;
  always #5 aclk = !aclk;

@@ends
  @@top core (
@@pins
  );

  always @(posedge aclk) begin
    cycle <= cycle + 1;
    aresetn <= cycle > 2;
    if (@@wrong || cycle > 64'd@@limit) begin
      $display("FAIL in cycle %0d", cycle);
      $fatal(1);
    end else if (@@done) begin
      $display("PASS: %0d samples", SAMPLES);
      $finish;
    end
  end
endmodule

// Sends the beats of a file: the first sample at full rate, and the others with gaps.
// A core with no tready needs them SPACING cycles apart, and a rest after its reset.
module @@{top}_tb_source #(
    parameter FILE = "", WIDTH = 8, BEATS = 1, SAMPLES = 1, SEED = 1, SPACING = 1
) (
    input wire aclk,
    input wire aresetn,
    output reg [WIDTH-1:0] tdata = 0,
    output reg tvalid = 0,
    input wire tready,
    output reg tlast = 0,
    output reg tuser = 0
);
  reg [WIDTH-1:0] beats[0:BEATS*SAMPLES-1];
  reg [31:0] noise = SEED;
  integer sent = 0, rest = @@waking;
  initial $readmemh(FILE, beats);
  always @(posedge aclk) begin
    noise <= noise * 1664525 + 1013904223;
    if (aresetn && (!tvalid || tready)) begin
      tvalid <= 0;
      if (rest > 0) rest <= rest - 1;
      else if (sent < BEATS * SAMPLES && (sent < BEATS || noise[31:30] != 0)) begin
        tdata  <= beats[sent];
        tvalid <= 1;
        tlast  <= sent % BEATS == BEATS - 1;
        tuser  <= sent % BEATS == 0;
        sent   <= sent + 1;
        rest   <= SPACING - 1;
      end
    end
  end
endmodule

// Compares beats with those of a file, and stalls after the first sample.
module @@{top}_tb_sink #(
    parameter FILE = "", WIDTH = 8, BEATS = 1, SAMPLES = 1, SEED = 1, STALLS = 1
) (
    input wire aclk,
    input wire aresetn,
    input wire [WIDTH-1:0] tdata,
    input wire tvalid,
    output wire tready,
    input wire tlast,
    output wire done,
    output reg wrong = 0
);
  reg [WIDTH-1:0] beats[0:BEATS*SAMPLES-1];
  reg [31:0] noise = SEED;
  integer taken = 0;
  initial $readmemh(FILE, beats);
  assign tready = !STALLS || taken < BEATS || noise[31:30] != 0;
  assign done   = taken >= BEATS * SAMPLES;
  always @(posedge aclk) begin
    noise <= noise * 1664525 + 1013904223;
    if (aresetn && tvalid && tready) begin
      taken <= taken + 1;
      if (!done && (tdata !== beats[taken] || tlast !== (taken % BEATS == BEATS - 1))) begin
        $display("%m, sample %0d, beat %0d: expected %h, found %h with tlast %b", taken / BEATS,
                 taken % BEATS, beats[taken], tdata, tlast);
        wrong <= 1;
      end
    end
  end
endmodule
