# Packages @@top as an IP core, in board/vivado/ip.
# usage: vivado -mode batch -source board/package_ip.tcl
# This script has not been run by its authors, who have no Vivado.
set here [file dirname [file normalize [info script]]]
set staging $here/vivado/sources
file delete -force $staging $here/vivado/ip
file mkdir $staging

# Vivado knows a memory's contents by the suffix .mem, and packages only files that it knows.
foreach rom [glob -nocomplain -directory $here/../rtl *.hex] {
    file copy $rom $staging/[file rootname [file tail $rom]].mem
}
foreach source {@@sources} {
    set original [open $here/../rtl/$source]
    set copy [open $staging/$source w]
    puts -nonewline $copy [string map {.hex\" .mem\"} [read $original]]
    close $original
    close $copy
}

create_project -force package $here/vivado/package -part @@part
add_files -norecurse [glob -directory $staging *]
set_property top @@top [current_fileset]
update_compile_order -fileset sources_1

# The packager infers the interfaces from the names of the signals.
ipx::package_project -root_dir $here/vivado/ip -vendor hwexport -library user \
    -taxonomy /UserIP -import_files -set_current true -force
set package [ipx::current_core]
set_property name @@top $package
set_property version 1.0 $package
set_property display_name @@top $package
foreach stream {@@inputs @@outputs@@master} {
    ipx::associate_bus_interfaces -busif $stream -clock aclk $package
}
ipx::associate_bus_interfaces -clock aclk -reset aresetn $package
ipx::create_xgui_files $package
ipx::update_checksums $package
ipx::check_integrity $package
ipx::save_core $package
close_project
